# shellcheck shell=sh
# shellcheck disable=SC2030,SC2031,SC2116 # the subshells are what is tested
# Pipes, traps and background jobs, in the language that bash and dash share.
trap 'echo "exit trap: $?"' EXIT

seq 2000 | grep 7 | sort -rn | sed -n '1p;$p'
echo "nested: $(echo "a$(echo "b$(echo c)")")"
{
    yes
    echo "writer to a closed pipe: $?" >status
} | head -n 1
cat status

value=parent
(
    value=child
    cd / && exit 3
)
echo "subshell: $? $value"

tr '[:lower:]' '[:upper:]' <<END
here document of the $value
END

exec 3>log
sh -c 'echo from the child >&3'
echo from the parent >&3
exec 3>&-
cat log

./missing 2>/dev/null
echo "missing: $?"
./log 2>/dev/null
echo "not executable: $?"
# shellcheck disable=SC2016 # for the script to expand
echo 'echo "no first line: $1"' >plain
chmod +x plain
./plain argument

trap 'echo caught USR1' USR1
sh -c 'kill -USR1 $PPID'
trap '' USR2
sh -c 'kill -USR2 $$; echo USR2 is still ignored'

mkfifo gate
for code in 1 2 3; do
    (exit $code) &
    set -- "$@" $!
done
for pid; do
    wait "$pid"
    echo "background: $?"
done

(
    trap 'echo worker caught TERM; exit 9' TERM
    echo ready >gate
    while :; do sleep 0.1; done
) &
read -r _ <gate
kill $!
wait $!
echo "worker: $?"

{
    sleep 0
    sh -c 'echo ready >gate; exec sleep 1000' &
    read -r _ <gate
    kill -KILL $!
    wait $!
} 2>/dev/null
echo "killed: $?"
