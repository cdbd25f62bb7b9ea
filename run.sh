#!/usr/bin/env bash
# Usage: ./run.sh [OPTIONS] [FLAGS]
#
# Runs the recipe and ends with a summary and a report.
# Run it again to resume: finished work is skipped.
#
# Stages:
#   0  prepare manifests and labels (prepare.sh)
#   1  pretrain HuBERT, iteration 1
#   2  pretrain wav2vec 2.0
#   3  pretrain HuBERT with the Zipformer, iteration 1
#   4  relabel with a layer of iteration 1
#   5  pretrain HuBERT, iteration 2
#   6  fine-tune iteration 2 with CTC, if the corpus has transcripts
#   7  decode the dev and test splits
#
# Options:
#   --corpus NAME|PATH  sample (bundled, synthetic; the default), mini-librispeech, librispeech,
#                       or a folder or list of your own (docs/own-audio.md); repeat it to join several
#   --allow-commands 1, --audio-root PATH, --encoding NAME, --min-usable X
#                       how to read the corpus: see earful prepare --help
#   --preset NAME       tiny, small, base or large; default: tiny for the sample, base for 50 h or
#                       more on a GPU, otherwise small
#   --encoder NAME      transformer (skips stage 3) or zipformer (skips stage 1), for all other
#                       stages; default: the Transformer, and stage 3 as well
#   --frontend NAME     conv (the default) or fbank
#   --world-size N      GPUs to use on this machine
#   --device NAME       auto (the default), cpu or cuda
#   --stage N           the first stage to run
#   --stop-stage N      the last stage to run
#   --data-dir PATH     default: data for the sample, otherwise data/CORPUS
#   --exp-dir PATH      default: exp for the sample, otherwise exp/CORPUS
#
# With one stage after 0 selected, further FLAGS go to its command (see hubert/pretrain.py --help):
#   ./run.sh --stage 1 --stop-stage 1 --max-updates 200
# The published 960 h recipe:
#   ./run.sh --corpus librispeech --preset base --world-size 8
set -euo pipefail
# shellcheck source=local/stages.sh
source "$(dirname "$0")/local/stages.sh"
cd "$(dirname "$0")"
source local/environment.sh

preset="" encoder="" frontend=conv world_size="" device="" stage=0 stop_stage=100 data_dir="" exp_dir=""
options="corpus preset encoder frontend world_size device stage stop_stage data_dir exp_dir $reading_options"
parse_options "$@"
check_stages 7
((${#extra[@]} == 0 || (stage == stop_stage && stage > 0))) ||
  fail "${extra[0]} is not an option of run.sh: see $0 --help. For a flag of the trainer, select one" \
    "stage, as in --stage 1 --stop-stage 1. For one of earful prepare or label, use ./prepare.sh."
[[ "$preset" =~ ^(|tiny|small|base|large)$ ]] || fail "--preset must be tiny, small, base or large, not $preset."
[[ "$encoder" =~ ^(|transformer|zipformer)$ ]] || fail "--encoder must be transformer or zipformer, not $encoder."
[[ "$frontend" =~ ^(conv|fbank)$ ]] || fail "--frontend must be conv or fbank, not $frontend."
[[ "$stage,$stop_stage,$encoder" != @(1,1,zipformer|3,3,transformer) ]] ||
  fail "Stage $stage does not train the $encoder. See $0 --help."
[[ "$world_size" =~ ^(|[1-9][0-9]*)$ ]] || fail "--world-size must be a whole number from 1, not $world_size."
[[ "$device" =~ ^(|auto|cpu|cuda)$ ]] || fail "--device must be auto, cpu or cuda, not $device."
choose_folders
corpus=${corpora[*]}
use_environment ""

# A trainer that was asked to stop exits with 0. The next stage must not begin then.
end_if_stopped() {
  if grep -qsx stopped "$1/status"; then exit 0; fi
}

if begin_stage 0 "prepare the data" || [[ ! -d "$data_dir/manifests" ]]; then
  if ((stop_stage > 0)) && [[ -f "$data_dir/labels/info.json" ]] && grep -qsvx finished "$exp_dir"/*/status; then
    echo "Keeping $data_dir as it is, since an unfinished run in $exp_dir needs it to resume."
  else
    supervised ./prepare.sh "${corpora[@]/#/--corpus=}" --data-dir "$data_dir" ${reading[@]+"${reading[@]}"}
  fi
fi

if [[ -z "$preset" ]] && ((stop_stage > 0)); then
  preset=$(python -m local.choose_preset "$corpus" "$data_dir/manifests" ${device:+--device "$device"})
fi

suffix=""
if [[ "$frontend" != conv ]]; then suffix="-$frontend"; fi
recipe=hubert prefix=""
if [[ "$encoder" == zipformer ]]; then recipe=zipformer prefix=zipformer-; fi
iteration1="$exp_dir/$recipe$suffix"
iteration2="$exp_dir/$recipe-iter2$suffix"
finetuned="$exp_dir/${prefix}finetune$suffix"
new_labels="$data_dir/labels-$recipe$suffix"

# As published: 250k updates in iteration 1, then 500 clusters. Small corpora get fewer.
# Labels that exist keep their number of clusters, and flags that choose another schedule win.
first_length=() clusters=100
if [[ "$preset" == @(base|large) ]]; then first_length=(--total-updates 250000) clusters=500; fi
if [[ "${extra[*]:-}" =~ --(base-lr|optimizer|scheduler) ]]; then first_length=(); fi
if [[ -f "$new_labels/info.json" ]]; then clusters=""; fi

# What serves the small Zipformer best (docs/results.md). Work that has begun goes on as it began.
features=() start=()
if [[ "$preset,$encoder,$frontend" == small,zipformer,fbank ]]; then
  if [[ ! -f "$new_labels/info.json" ]]; then features=(--layer -1 --normalize-features 1); fi
  if [[ ! -f "$iteration2/last.pt" ]] || grep -qsF -- "--init-from $iteration1/" "$iteration2"/log/*; then
    start=(--init-from "$iteration1/last.pt")
  fi
fi

if [[ "$encoder" != zipformer ]] && begin_stage 1 "pretrain HuBERT, iteration 1"; then
  out="$exp_dir/hubert$suffix"
  python hubert/pretrain.py \
    --objective hubert \
    --frontend "$frontend" \
    --preset "$preset" \
    ${world_size:+--world-size "$world_size"} \
    ${device:+--device "$device"} \
    --manifest-dir "$data_dir/manifests" \
    --label-dir "$data_dir/labels" \
    --exp-dir "$out" \
    ${first_length[@]+"${first_length[@]}"} \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$out"
fi

if begin_stage 2 "pretrain wav2vec 2.0"; then
  out="$exp_dir/${prefix}wav2vec2$suffix"
  python "$recipe/pretrain.py" \
    --objective wav2vec2 \
    --frontend "$frontend" \
    --preset "$preset" \
    ${world_size:+--world-size "$world_size"} \
    ${device:+--device "$device"} \
    --manifest-dir "$data_dir/manifests" \
    --exp-dir "$out" \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$out"
fi

if [[ "$encoder" != transformer ]] && begin_stage 3 "pretrain HuBERT with the Zipformer, iteration 1"; then
  out="$exp_dir/zipformer$suffix"
  python zipformer/pretrain.py \
    --objective hubert \
    --frontend "$frontend" \
    --preset "$preset" \
    ${world_size:+--world-size "$world_size"} \
    ${device:+--device "$device"} \
    --manifest-dir "$data_dir/manifests" \
    --label-dir "$data_dir/labels" \
    --exp-dir "$out" \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$out"
fi

if begin_stage 4 "relabel"; then
  python -m earful label \
    --checkpoint "$iteration1/last.pt" \
    ${clusters:+--num-clusters "$clusters"} \
    ${features[@]+"${features[@]}"} \
    ${world_size:+--world-size "$world_size"} \
    ${device:+--device "$device"} \
    --manifest-dir "$data_dir/manifests" \
    --label-dir "$new_labels" \
    ${extra[@]+"${extra[@]}"}
fi

if begin_stage 5 "pretrain HuBERT, iteration 2"; then
  if ((${#start[@]} && ${#extra[@]})) && [[ ! -f "$iteration2/last.pt" ]]; then # They may give it another shape.
    echo "With flags of your own, this stage goes on from iteration 1 only if they include ${start[*]}."
    start=()
  fi
  python "$recipe/pretrain.py" \
    --objective hubert \
    --frontend "$frontend" \
    --preset "$preset" \
    ${world_size:+--world-size "$world_size"} \
    ${device:+--device "$device"} \
    --manifest-dir "$data_dir/manifests" \
    --label-dir "$new_labels" \
    ${start[@]+"${start[@]}"} \
    --exp-dir "$iteration2" \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$iteration2"
fi

if ((stop_stage >= 6)) && ! python local/has_transcripts.py "$data_dir/manifests"; then
  printf '\nThe corpus has no transcripts, so there is nothing to fine-tune on or to decode.\n'
  stop_stage=5
fi

if begin_stage 6 "fine-tune"; then
  python "$recipe/finetune.py" \
    --pretrained-dir "$iteration2/last.pt" \
    ${world_size:+--world-size "$world_size"} \
    ${device:+--device "$device"} \
    --manifest-dir "$data_dir/manifests" \
    --exp-dir "$finetuned" \
    ${extra[@]+"${extra[@]}"}
  end_if_stopped "$finetuned"
fi

if begin_stage 7 "decode"; then
  shopt -s nullglob
  manifests=("$data_dir"/manifests/*_cuts_{dev,test}*.jsonl.gz)
  ((${#manifests[@]})) || echo "There is no dev or test split. $finetuned/log has the WER on the held-out cuts."
  for cuts in ${manifests[@]+"${manifests[@]}"}; do
    python "$recipe/decode.py" \
      --exp-dir "$finetuned" \
      --cuts "$cuts" \
      ${device:+--device "$device"} \
      ${extra[@]+"${extra[@]}"}
  done
fi

python -m local.summarize "$corpus" "$exp_dir"
