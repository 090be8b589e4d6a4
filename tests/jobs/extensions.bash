# shellcheck shell=bash
# What bash adds to the ways of starting and watching processes.
set -o pipefail

diff <(seq 3) <(seq 2 4)
(exit 2) | true | (exit 4) | cat
echo "pipeline: ${PIPESTATUS[*]} $?"

coproc doubler { while read -r number; do echo $((2 * number)); done; }
input=${doubler[1]}
for number in 1 20 300; do
    echo $number >&"$input"
    read -r answer <&"${doubler[0]}"
    echo "coprocess: $answer"
done
exec {input}>&-
wait

mkfifo gate
(read -r code <gate && exit "$code") &
(exit 5) &
wait $!
echo "quick job: $?"
echo 6 >gate &
wait

exec {silent}<>gate
read -r -t 0.1 -u $silent
echo "read with a timeout: $?"

trap 'echo "error trap: $?"' ERR
timeout 0.2 sleep 1000
trap - ERR

(ulimit -n 50 && exec bash -c 'ulimit -n')
(exec -a renamed bash -c 'echo $0')
([[ $BASHPID != "$$" ]] && echo "a subshell has its own pid")
printf '%s\n' {1..4} | xargs -P 2 -n 1 expr 10 '*' | sort -n
echo "done"
