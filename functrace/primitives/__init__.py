"""Layer 2 (internal): the primitives, each with its type rule, eager implementation and rules.

Importing this package also gives `Array` its arithmetic operators, which the rules use.
"""

from functrace.primitives import operators as operators
