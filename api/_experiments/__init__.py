"""Many runs: sweeps, studies, and the comparison of their results."""
