"""The Transformer encoder of wav2vec 2.0 and HuBERT, and the layers that only it uses."""
