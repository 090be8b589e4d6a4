# shellcheck shell=sh
# Commits, clones through a pack, and pushes back. Fixed names and dates make the hashes repeat.
set -e
export GIT_CONFIG_NOSYSTEM=1
export GIT_AUTHOR_NAME=Test GIT_AUTHOR_EMAIL=test@localhost GIT_AUTHOR_DATE='1000000000 +0000'
export GIT_COMMITTER_NAME=Test GIT_COMMITTER_EMAIL=test@localhost
export GIT_COMMITTER_DATE="$GIT_AUTHOR_DATE"

cd project
git init --quiet --initial-branch=main
printf '#!/bin/sh\necho hook ran\n' >.git/hooks/pre-commit
chmod +x .git/hooks/pre-commit
seq 50000 >numbers
git add .
git commit --message='Add the project'

git clone --quiet --no-local . ../clone
cd ../clone
echo 50001 >>numbers
git commit --all --message='Change the clone'
git push --quiet origin main:changed

cd ../project
git fsck --strict
git log --stat changed
