"""Deep and pretrained networks, with every option of ours at its default."""
