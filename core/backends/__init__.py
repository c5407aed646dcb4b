"""Framework-specific code. Nothing else in `core` imports a framework, except `optimizers`."""
