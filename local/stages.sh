# shellcheck shell=bash
# Kaldi-style options and stages, for prepare.sh and run.sh. Source it before leaving the caller's folder.

caller_dir=$PWD
extra=()
corpus="" corpora=()

fail() {
  echo "Error: $*" >&2
  exit 1
}

# The script's opening comment is its help.
print_help() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$(basename "$0")"
}

# Set the variables named in $options from --name VALUE or --name=VALUE. Other words go to $extra.
# Each --corpus is added to $corpora.
parse_options() {
  local name
  while (($#)); do
    if [[ "$1" == -h || "$1" == --help ]]; then
      print_help
      exit 0
    fi
    name=${1%%=*}
    name=${name#--}
    name=${name//-/_}
    if [[ "$1" != --* || " ${options:?} " != *" $name "* ]]; then
      extra+=("$1")
    elif [[ "$1" == *=* ]]; then
      printf -v "$name" %s "${1#*=}"
    else
      [[ $# -gt 1 && "$2" != --* ]] || fail "$1 needs a value. See $0 --help."
      printf -v "$name" %s "$2"
      shift
    fi
    if [[ -n "${corpus:-}" ]]; then corpora+=("$corpus") corpus=""; fi
    shift
  done
}

# Check $stage and $stop_stage against the last stage that there is.
check_stages() {
  [[ "${stage:?}" =~ ^(0|-?[1-9][0-9]*)$ && "${stop_stage:?}" =~ ^(0|[1-9][0-9]*)$ ]] ||
    fail "--stage and --stop-stage take whole numbers. See $0 --help."
  ((stage <= $1)) || fail "There is no stage $stage: the last is $1. See $0 --help."
  ((stage <= stop_stage)) || fail "--stage $stage comes after --stop-stage $stop_stage, so nothing would run."
  ((stage >= 0)) || stage=0
  ((stop_stage <= $1)) || stop_stage=$1
}

# Announce stage $1, if it is selected.
begin_stage() {
  ((stage <= $1 && $1 <= stop_stage)) || return 1
  printf '\n== %s, stage %s: %s\n' "$(basename "$0")" "$1" "$2"
}

# Run a command, pass on any signal that the script gets, and end the script after such a signal.
supervised() {
  local child status=0 signalled=""
  "$@" <&0 &
  child=$!
  trap 'signalled=1; kill -TERM "$child" 2>/dev/null' TERM INT USR1 HUP
  # A trapped signal ends `wait` early, while the child is still saving its checkpoint.
  until wait "$child" && status=0 || { status=$? && ! kill -0 "$child" 2>/dev/null; }; do :; done
  trap - TERM INT USR1 HUP
  [[ -z "$signalled" ]] || exit "$status"
  return "$status"
}

python() {
  supervised "$(type -P python)" "$@"
}

# A path as the caller meant it, although the scripts run in the recipe's root.
from_caller() {
  if [[ "$1" == /* || "$caller_dir" -ef . ]]; then echo "$1"; else echo "$caller_dir/$1"; fi
}

# The options that both scripts hand to `earful prepare`.
reading_options="allow_commands audio_root encoding min_usable"
for name in $reading_options; do printf -v "$name" %s ""; done

# Settle $corpora, $reading, $data_dir and $exp_dir. Each corpus but the sample gets subfolders of its own.
choose_folders() {
  local index path name subfolder=""
  ((${#corpora[@]})) || corpora=(sample)
  for index in "${!corpora[@]}"; do
    name=${corpora[index]}
    if [[ "$name" != @(sample|mini-librispeech|librispeech) ]]; then
      path=$(from_caller "$name")
      [[ -e "$path" ]] ||
        fail "--corpus $path is not a folder or a file. Give one, or sample, mini-librispeech or librispeech."
      corpora[index]=$path
      if [[ -d "$path" ]]; then
        name=$(basename "$(cd "$path" && pwd)")
      else
        name=$(basename "$(cd "$(dirname "$path")" && pwd)")-$(basename "${path%.*}")
      fi
    fi
    subfolder+="+$name"
  done
  if [[ "$subfolder" == +sample && "${corpora[0]}" == sample ]]; then subfolder=""; else subfolder="/${subfolder#+}"; fi
  if [[ -n "${audio_root:-}" ]]; then audio_root=$(from_caller "$audio_root"); fi
  reading=()
  for name in $reading_options; do
    if [[ -n "${!name:-}" ]]; then reading+=("--${name//_/-}" "${!name}"); fi
  done
  if [[ -n "${data_dir:-}" ]]; then data_dir=$(from_caller "$data_dir"); else data_dir="data$subfolder"; fi
  if [[ -n "${exp_dir:-}" ]]; then exp_dir=$(from_caller "$exp_dir"); else exp_dir="exp$subfolder"; fi
}
