"""Frame labels for HuBERT: features, k-means, and how well the clusters match phones."""
