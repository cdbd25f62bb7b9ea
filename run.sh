#!/usr/bin/env bash
# Usage: ./run.sh [OPTIONS] [FLAGS]
#
# Runs the recipe and prints a summary. Run it again to resume: finished work is skipped.
#
# Stages:
#   0  prepare manifests and labels (prepare.sh)
#   1  pretrain HuBERT
#   2  pretrain wav2vec 2.0
#
# Options:
#   --corpus NAME|PATH  sample (bundled, synthetic; the default), mini-librispeech, librispeech,
#                       a LibriSpeech folder, or any folder of audio
#   --preset NAME       tiny, small, base or large; default: tiny for the sample, base for 50 h or
#                       more on a GPU, otherwise small
#   --world-size N      GPUs to use on this machine
#   --stage N           the first stage to run
#   --stop-stage N      the last stage to run
#   --data-dir PATH     default: data for the sample, otherwise data/CORPUS
#   --exp-dir PATH      default: exp for the sample, otherwise exp/CORPUS
#
# With one training stage selected, further FLAGS go to the trainer:
#   ./run.sh --stage 1 --stop-stage 1 --max-updates 200
# The published 960 h recipe:
#   ./run.sh --corpus librispeech --preset base --world-size 8
set -euo pipefail
# shellcheck source=local/stages.sh
source "$(dirname "$0")/local/stages.sh"
cd "$(dirname "$0")"
source local/environment.sh

corpus=sample preset="" world_size=1 stage=0 stop_stage=100 data_dir="" exp_dir=""
options="corpus preset world_size stage stop_stage data_dir exp_dir"
parse_options "$@"
check_stages 2
((${#extra[@]} == 0 || (stage == stop_stage && stage > 0))) ||
  fail "${extra[0]} is not an option of run.sh. To pass it to the trainer, select one training stage," \
    "as in --stage 1 --stop-stage 1. See $0 --help."
[[ "$preset" =~ ^(|tiny|small|base|large)$ ]] || fail "--preset must be tiny, small, base or large, not $preset."
[[ "$world_size" =~ ^[1-9][0-9]*$ ]] || fail "--world-size must be a whole number from 1, not $world_size."
choose_folders
use_environment ""

# A trainer that was asked to stop exits with 0. The next stage must not begin then.
end_if_stopped() {
  if grep -qsx stopped "$1/status"; then exit 0; fi
}

if begin_stage 0 "prepare the data" || [[ ! -d "$data_dir/manifests" ]]; then
  ./prepare.sh --corpus "$corpus" --data-dir "$data_dir"
fi

if [[ -z "$preset" ]] && ((stop_stage > 0)); then
  preset=$(python -m local.choose_preset "$corpus" "$data_dir/manifests")
fi

if begin_stage 1 "pretrain HuBERT"; then
  python hubert/pretrain.py \
    --objective hubert \
    --preset "$preset" \
    --world-size "$world_size" \
    --manifest-dir "$data_dir/manifests" \
    --label-dir "$data_dir/labels" \
    --exp-dir "$exp_dir/hubert" \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$exp_dir/hubert"
fi

if begin_stage 2 "pretrain wav2vec 2.0"; then
  python hubert/pretrain.py \
    --objective wav2vec2 \
    --preset "$preset" \
    --world-size "$world_size" \
    --manifest-dir "$data_dir/manifests" \
    --exp-dir "$exp_dir/wav2vec2" \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$exp_dir/wav2vec2"
fi

python -m local.summarize "$corpus" "$exp_dir"
