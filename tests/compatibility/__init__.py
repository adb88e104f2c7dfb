"""What released versions promise: their public names, and the state that they stored.

The tests are black-box, and check that released names are a subset of the current ones. Add
expected values for a new release; never change those of an earlier one.
"""
