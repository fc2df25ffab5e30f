"""The passes from a traced fusion to one rank's `Plan`. `pipeline` orders them."""
