"""One module for each backend of Keras. Only these import the other adapters.

`hvdp.keras.backend.backend()` loads the one in use by name. Each offers:

- `collective(kind, value, **arguments)`: that adapter's function `kind`, on any array-like value;
- `reduce_gradients(options, gradients, variables, **settings)`: the reduced gradients, and
  whether an update is due;
- `hook_for(compression)`, `is_variable(value)` and `key_of(variable)`;
- `uncompiled(function)`: the function, hidden from the framework's compiler.
"""
