#!/usr/bin/env bash
# Usage: ./prepare.sh [OPTIONS] [FLAGS]
#
# Makes manifests and labels. Finished work is skipped while its inputs stay the same.
#
# Stages:
#   0  download the corpus if need be, check its audio, write lhotse cut manifests (earful prepare)
#   1  cluster MFCC frames into HuBERT's labels (earful label)
#   2  train a BPE model on the transcripts, if there are any (earful bpe)
#
# Options:
#   --corpus NAME|PATH  sample (bundled, synthetic; the default), mini-librispeech, librispeech,
#                       or a folder or list of your own (docs/own-audio.md); repeat it to join several
#   --allow-commands 1, --audio-root PATH, --encoding NAME, --min-usable X
#                       how to read the corpus: see earful prepare --help
#   --stage N           the first stage to run
#   --stop-stage N      the last stage to run
#   --data-dir PATH     default: data for the sample, otherwise data/CORPUS
#   --exp-dir PATH      accepted so that run.sh's options fit here too; nothing is written to it
#
# With one stage selected, further FLAGS go to its command:
#   ./prepare.sh --stage 1 --num-clusters 200
set -euo pipefail
# shellcheck source=local/stages.sh
source "$(dirname "$0")/local/stages.sh"
cd "$(dirname "$0")"
source local/environment.sh

stage=0 stop_stage=100 data_dir="" exp_dir=""
options="corpus stage stop_stage data_dir exp_dir $reading_options"
parse_options "$@"
check_stages 2
((${#extra[@]} == 0 || stage == stop_stage)) ||
  fail "${extra[0]} is not an option of prepare.sh. To pass it on, select one stage. See $0 --help."
choose_folders
use_environment ""

if begin_stage 0 "manifests"; then
  python -m earful prepare "${corpora[@]}" \
    --manifest-dir "$data_dir/manifests" \
    ${reading[@]+"${reading[@]}"} \
    ${extra[@]+"${extra[@]}"}
fi

if begin_stage 1 "labels"; then
  # A corpus large enough for the base preset gets the published labels. Labels that exist stay as they are.
  features=()
  if [[ ! -f "$data_dir/labels/info.json" && ! "${extra[*]:-}" =~ --(from-fairseq|checkpoint) ]] &&
    [[ $(python -m local.choose_preset "${corpora[*]}" "$data_dir/manifests" --device cuda) == small ]]; then
    features=(--normalize-features 1)
  fi
  python -m earful label \
    ${features[@]+"${features[@]}"} \
    --manifest-dir "$data_dir/manifests" \
    --label-dir "$data_dir/labels" \
    ${extra[@]+"${extra[@]}"}
fi

if begin_stage 2 "BPE model"; then
  if python local/has_transcripts.py "$data_dir/manifests"; then
    python -m earful bpe \
      --manifest-dir "$data_dir/manifests" \
      --bpe-model "$data_dir/bpe.model" \
      ${extra[@]+"${extra[@]}"}
  else
    echo "Skipped, as $data_dir/manifests has no training transcripts."
  fi
fi
