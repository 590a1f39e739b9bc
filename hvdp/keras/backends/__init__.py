"""One module for each backend of Keras. Only these import the other adapters.

`hvdp.keras.backend.backend()` loads the one in use by name. Each offers:

- `FRAMEWORK`: that adapter's `Framework`, with the variables of Keras as its variables;
- `collective(kind, value, **arguments)`: that adapter's function `kind`, on any array-like value;
- `reduce_gradients(options, gradients, variables, **settings)`: the reduced gradients, and
  whether an update is due;
- `after_update(options, values)`: lets the check of the replicas see what the update has left.
  `values` pairs variables with the values that a stateless step has for them;
- `uncompiled(function)`: the function, hidden from the framework's compiler.
"""

from hvdp.gradients.functional import VariableKey


def is_variable(value: object) -> bool:
    return hasattr(value, "assign") and hasattr(value, "shape")


class KerasVariables:
    """Completes a `Framework` that has no variables of its own."""

    def is_variable(self, value: object) -> bool:
        return is_variable(value)

    def key_of(self, variable: object) -> VariableKey:
        if not is_variable(variable):
            raise ValueError(f"Expected a variable, but got a {type(variable).__name__}.")
        return VariableKey.of(variable)
