"""The Conformer encoder, as in w2v-BERT 2.0 and wav2vec2-conformer."""
