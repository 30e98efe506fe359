"""`ext.vmap` and `ext.jvp`. `ext.dispatch.levels` explains their tensors."""
