# The keeper of a simulator's own image, which need not have Python. It runs its arguments, reports their
# memory as harness.worker.keeper.main does, and ends them at the first order, or when the lifeline breaks.
read -r _launch || exit 0
exec 3<&0
"$@" </dev/null >&2 &
server=$!
(read -r _order <&3; kill -9 "$server") &

report() {
    used=0 kills=0
    for file in memory.stat memory.events memory/memory.stat memory/memory.oom_control; do
        [ -r "/sys/fs/cgroup/$file" ] && while read -r name value; do
            case "$file:$name" in
                memory.stat:anon | memory.stat:shmem | *:total_rss | *:total_shmem) used=$((used + value)) ;;
                *:oom_kill) kills=$value ;;
            esac
        done <"/sys/fs/cgroup/$file"
    done
    [ "$used" -gt "${peak:=0}" ] && peak=$used
    echo "{\"kind\": \"$1\", \"used_bytes\": $used, \"peak_bytes\": $peak, \"oom\": $kills, \"code\": $2}"
}

while kill -0 "$server" 2>/dev/null && [ "${kills:-0}" = 0 ]; do
    report pulse 0
    sleep 0.2
done
kill -9 "$server" 2>/dev/null
wait "$server"
report exit $?
