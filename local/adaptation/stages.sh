# shellcheck shell=bash
# shellcheck disable=SC2154  # run.sh and the plan set what is read here.
# The stages of run.sh --init-from, after stage 0. See docs/walkthrough.md.

# The runs are named after the model, so that one report compares several.
name=${init_from%/last.pt}
runs="$exp_dir/$(basename "${name%.pt}")${language:+-$language}"

if [[ -n "$language" ]]; then
  [[ -e "$runs-source/model.pt" ]] || earful import "$init_from" "$runs-source/model.pt" --language "$language"
  init_from="$runs-source/model.pt"
fi

# Sets $train, $dev and $scored, which are manifests, $is_recogniser, and each stage's flags.
plan_adaptation() {
  local assignments
  assignments=$(python -m local.adaptation "$init_from" --data-dir "$data_dir" --runs "$runs" \
    --device "$device" --world-size "$world_size" --objective "$objective" "$@" --extra "${extra[@]}")
  eval "$assignments"
}

# Where the results of the model $1 go. A public one has no folder of its own.
home_of() {
  if [[ "$1" == "$init_from" ]]; then echo "$runs-source"; else echo "$1"; fi
}

# Decode the manifest $2 with the model $1 and any further flags, into $results, whose name ends in $3.
decode() {
  local name
  name=$(basename "${2%.gz}" .jsonl)
  results="$(home_of "$1")/decode/${name/_cuts_/-}-$3"
  earful decode --checkpoint "$1" --cuts "$2" --out-dir "$results" "${on_device[@]}" "${@:4}"
}

plan_adaptation --describe
if ((stage == 1 && stop_stage == 1 && !${#probe_flags[@]} || stage == 2 && stop_stage == 2 && !${#continued_flags[@]})); then
  fail "The plan has no stage $stage for this model, corpus and device. See docs/walkthrough.md."
fi

if ((${#probe_flags[@]})) && begin_stage 1 "probe the model"; then
  earful probe "$init_from" --out "$runs-source/probe.json" "${on_device[@]}" "${probe_flags[@]}" "${extra[@]}"
  ((stop_stage < 6)) || plan_adaptation # On a CPU, the head reads the layer that the probe has chosen.
fi

if ((${#continued_flags[@]})) && begin_stage 2 "continue pretraining"; then
  earful pretrain --init-from "$init_from" --exp-dir "$runs-continued" "${hardware[@]}" \
    "${continued_flags[@]}" "${extra[@]}"
  end_if_stopped "$runs-continued"
  ((!${#probe_flags[@]})) || probe "$runs-continued"
fi

if begin_stage 6 "fine-tune"; then
  earful finetune --pretrained-dir "$init_from" --exp-dir "$runs-finetune" "${hardware[@]}" \
    "${finetune_flags[@]}" "${extra[@]}"
  end_if_stopped "$runs-finetune"
  if grep -qsx finished "$runs-continued/status"; then
    earful finetune --pretrained-dir "$runs-continued" --exp-dir "$runs-continued-finetune" "${hardware[@]}" \
      "${finetune_flags[@]}" "${extra[@]}"
    end_if_stopped "$runs-continued-finetune"
  fi
fi

if begin_stage 7 "choose on dev, and decode"; then
  models=("$runs-finetune")
  if $is_recogniser; then models=("$init_from" "${models[@]}"); fi
  if is_finished "$runs-continued-finetune"; then models+=("$runs-continued-finetune"); fi
  best=${models[0]}
  if ((${#models[@]} > 1)); then
    scores=()
    for model in "${models[@]}"; do
      if decode "$model" "$dev" greedy; then scores+=("$model" "$results"); fi
    done
    ((${#scores[@]})) || fail "No recogniser could be decoded."
    best=$(python -m local.adaptation.choose "${scores[@]}")
  fi

  # A decoding with a language model gives the greedy WER too.
  lm="$(home_of "$best")/lm.arpa"
  can_use_lm && build_lm "$best" "$lm" "${train[@]}" --manifest-dir "$(dirname "${scored[0]}")" || lm=""
  for cuts in "${scored[@]}"; do
    if [[ -z "$lm" ]] || ! decode "$best" "$cuts" lm-tuned --lm "$lm" --tune-on "$dev"; then
      decode "$best" "$cuts" greedy
    fi
  done
  printf '\nTo use the recogniser: earful transcribe %q AUDIO\n' "$best"
fi
