"""One policy's tensors: its state, networks, actor and learner, and the hooks that make them."""
