# Ends the processes of the member whose folder this is in, and removes its temp folder.
folder=${0%/kit/stop.sh}

marked() {
    grep -lszxF "SKATE_FOLDER=$folder" /proc/[0-9]*/environ | cut -d/ -f3
}

if [ -O "$folder/temp/" ]; then
    (SKATE_FOLDER=$folder && . "$folder/kit/environment.sh" && skate stop >/dev/null)
fi
# What is left is a command that still runs, or something that one put in the background.
for signal in TERM KILL; do
    kill -$signal $(marked) 2>/dev/null
    for _ in {1..30}; do
        [ -n "$(marked)" ] || break 2
        sleep 0.1
    done
done
if [ -O "$folder/temp/" ]; then
    rm -rf "$(readlink "$folder/temp")" || exit
fi
rm -f "$folder/temp"
