"""The Zipformer2 encoder (Yao et al., 2024), with the constants of icefall's self-supervised recipe."""
