"""The `maskwell` command. Heavy imports happen inside commands, so `--help` is instant."""
