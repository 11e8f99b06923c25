"""The layers that transformer blocks are built from: attention, MLP, mixture of experts, norms and RoPE."""
