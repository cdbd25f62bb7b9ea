#!/usr/bin/env bash
# Usage: ./run.sh [OPTIONS] [FLAGS]
#
# Runs the recipe and prints a summary. Run it again to resume: finished work is skipped.
#
# Stages:
#   0  prepare manifests and labels (prepare.sh)
#   1  pretrain HuBERT
#   2  pretrain wav2vec 2.0
#   3  pretrain HuBERT with the Zipformer
#
# Options:
#   --corpus NAME|PATH  sample (bundled, synthetic; the default), mini-librispeech, librispeech,
#                       a LibriSpeech folder, or any folder of audio
#   --preset NAME       tiny, small, base or large; default: tiny for the sample, base for 50 h or
#                       more on a GPU, otherwise small
#   --encoder NAME      transformer (stages 1 and 2) or zipformer (stage 3, and stage 2 with the
#                       Zipformer); default: all three stages
#   --frontend NAME     conv (the default) or fbank
#   --world-size N      GPUs to use on this machine
#   --stage N           the first stage to run
#   --stop-stage N      the last stage to run
#   --data-dir PATH     default: data for the sample, otherwise data/CORPUS
#   --exp-dir PATH      default: exp for the sample, otherwise exp/CORPUS
#
# With one training stage selected, further FLAGS go to the trainer (see hubert/pretrain.py --help):
#   ./run.sh --stage 1 --stop-stage 1 --max-updates 200
# The published 960 h recipe:
#   ./run.sh --corpus librispeech --preset base --world-size 8
set -euo pipefail
# shellcheck source=local/stages.sh
source "$(dirname "$0")/local/stages.sh"
cd "$(dirname "$0")"
source local/environment.sh

corpus=sample preset="" encoder="" frontend=conv world_size="" stage=0 stop_stage=100 data_dir="" exp_dir=""
options="corpus preset encoder frontend world_size stage stop_stage data_dir exp_dir"
parse_options "$@"
check_stages 3
((${#extra[@]} == 0 || (stage == stop_stage && stage > 0))) ||
  fail "${extra[0]} is not an option of run.sh: see $0 --help. For a flag of the trainer, select one" \
    "stage, as in --stage 1 --stop-stage 1. For one of earful prepare or label, use ./prepare.sh."
[[ "$preset" =~ ^(|tiny|small|base|large)$ ]] || fail "--preset must be tiny, small, base or large, not $preset."
[[ "$encoder" =~ ^(|transformer|zipformer)$ ]] || fail "--encoder must be transformer or zipformer, not $encoder."
[[ "$frontend" =~ ^(conv|fbank)$ ]] || fail "--frontend must be conv or fbank, not $frontend."
[[ "$stage,$stop_stage,$encoder" != @(1,1,zipformer|3,3,transformer) ]] ||
  fail "Stage $stage does not train the $encoder. See $0 --help."
[[ "$world_size" =~ ^(|[1-9][0-9]*)$ ]] || fail "--world-size must be a whole number from 1, not $world_size."
choose_folders
use_environment ""

# A trainer that was asked to stop exits with 0. The next stage must not begin then.
end_if_stopped() {
  if grep -qsx stopped "$1/status"; then exit 0; fi
}

if begin_stage 0 "prepare the data" || [[ ! -d "$data_dir/manifests" ]]; then
  if ((stop_stage > 0)) && [[ -f "$data_dir/labels/info.json" ]] && grep -qsvx finished "$exp_dir"/*/status; then
    echo "Keeping $data_dir as it is, since an unfinished run in $exp_dir needs it to resume."
  else
    supervised ./prepare.sh --corpus "$corpus" --data-dir "$data_dir"
  fi
fi

if [[ -z "$preset" ]] && ((stop_stage > 0)); then
  preset=$(python -m local.choose_preset "$corpus" "$data_dir/manifests")
fi

suffix=""
if [[ "$frontend" != conv ]]; then suffix="-$frontend"; fi

if [[ "$encoder" != zipformer ]] && begin_stage 1 "pretrain HuBERT"; then
  out="$exp_dir/hubert$suffix"
  python hubert/pretrain.py \
    --objective hubert \
    --frontend "$frontend" \
    --preset "$preset" \
    ${world_size:+--world-size "$world_size"} \
    --manifest-dir "$data_dir/manifests" \
    --label-dir "$data_dir/labels" \
    --exp-dir "$out" \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$out"
fi

if begin_stage 2 "pretrain wav2vec 2.0"; then
  out="$exp_dir/wav2vec2$suffix"
  if [[ "$encoder" == zipformer ]]; then out="$exp_dir/zipformer-wav2vec2$suffix"; fi
  python hubert/pretrain.py \
    --objective wav2vec2 \
    --encoder "${encoder:-transformer}" \
    --frontend "$frontend" \
    --preset "$preset" \
    ${world_size:+--world-size "$world_size"} \
    --manifest-dir "$data_dir/manifests" \
    --exp-dir "$out" \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$out"
fi

if [[ "$encoder" != transformer ]] && begin_stage 3 "pretrain HuBERT with the Zipformer"; then
  out="$exp_dir/zipformer$suffix"
  python zipformer/pretrain.py \
    --objective hubert \
    --frontend "$frontend" \
    --preset "$preset" \
    ${world_size:+--world-size "$world_size"} \
    --manifest-dir "$data_dir/manifests" \
    --label-dir "$data_dir/labels" \
    --exp-dir "$out" \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$out"
fi

python -m local.summarize "$corpus" "$exp_dir"
