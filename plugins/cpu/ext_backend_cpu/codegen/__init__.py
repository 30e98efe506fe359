"""From lowered IR to LLVM text. `module.generate` is the way in."""
