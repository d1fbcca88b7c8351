# The keeper of a simulator's own image, which need not have Python. It runs its arguments, reports their
# memory as harness.worker.keeper.main does, and ends them at the first order, or when the lifeline breaks.
read -r _launch || exit 0
exec 3<&0
"$@" </dev/null >&2 &
server=$!
(read -r _order <&3; kill -9 "$server") &

read_cgroup() {
    for file in memory.stat memory.events memory/memory.stat memory/memory.oom_control; do
        [ -r "/sys/fs/cgroup/$file" ] && while read -r name value; do
            case "$file:$name" in
                memory.stat:anon | memory.stat:shmem | *:total_rss | *:total_shmem) used=$((used + value)) ;;
                *:oom_kill) kills=$value ;;
            esac
        done <"/sys/fs/cgroup/$file"
    done
}

# Under Apptainer the processes are the container's own, and the cgroup is not.
read_processes() {
    for file in /proc/[0-9]*/smaps_rollup; do
        while read -r name kib _unit; do
            case "$name" in
                Pss_Anon: | Pss_Shmem:) used=$((used + kib * 1024)) ;;
            esac
        done <"$file"
    done 2>/dev/null
    [ "$used" -gt "$HARNESS_WATCHED_CAP_BYTES" ] && kills=1
}

report() {
    used=0
    if [ -n "$HARNESS_WATCHED_CAP_BYTES" ]; then read_processes; else read_cgroup; fi
    [ "$used" -gt "${peak:=0}" ] && peak=$used
    # The empty line ends any line that the server has left unfinished.
    [ "$1" = exit ] && echo
    echo "{\"kind\": \"$1\", \"used_bytes\": $used, \"peak_bytes\": $peak, \"oom\": ${kills:=0}, \"code\": $2}"
}

while kill -0 "$server" 2>/dev/null && [ "${kills:-0}" = 0 ]; do
    report pulse 0
    sleep 0.2
done
kill -9 "$server" 2>/dev/null
wait "$server"
report exit $?
