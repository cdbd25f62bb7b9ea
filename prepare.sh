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
#   --allow-commands 1, --audio-root PATH, --encoding NAME, --keep-non-speech 1, --keep-repeats 1,
#   --min-usable X, --pack 1, --split NAME=SPLIT
#                       how to read the corpus: see earful prepare --help
#   --transcript NAME   the tier, language or suffix to read, where a recording has several transcripts
#   --stage N           the first stage to run
#   --stop-stage N      the last stage to run
#   --data-dir PATH     default: data for the sample, otherwise data/CORPUS
#   --exp-dir PATH      accepted so that run.sh's options fit here too; nothing is written to it
#
# With one stage selected, further FLAGS go to its command:
#   ./prepare.sh --stage 1 --num-clusters 200
set -eo pipefail
# shellcheck source=local/stages.sh
source "$(dirname "$0")/local/stages.sh"

parse_options "" "$@"
check_stages 2
((${#extra[@]} == 0 || stage == stop_stage)) ||
  fail "${extra[0]} is not an option of prepare.sh. To pass it on, select one stage. See $0 --help."
choose_folders
use_environment ""
manifests="$data_dir/manifests"

if begin_stage 0 "manifests"; then
  earful prepare "${corpora[@]}" --manifest-dir "$manifests" "${reading[@]}" "${extra[@]}"
fi

# Sets $has_transcripts and $mfcc_flags. The labels suit the preset that the corpus would get on a GPU.
make_plan --device cuda --stage mfcc "$data_dir/labels"

if begin_stage 1 "labels"; then
  earful label --manifest-dir "$manifests" --label-dir "$data_dir/labels" "${mfcc_flags[@]}" "${extra[@]}"
fi

if begin_stage 2 "BPE model"; then
  if $has_transcripts; then
    earful bpe --manifest-dir "$manifests" --bpe-model "$data_dir/bpe.model" "${extra[@]}"
  else
    echo "Skipped, as $manifests has no training transcripts."
  fi
fi
