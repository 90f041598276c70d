"""What the package build runs: it fetches the makers' wheel and compiles the bridge."""
