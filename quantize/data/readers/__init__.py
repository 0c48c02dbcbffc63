"""One module for each form of source. Each divides it into parts that can be read on their own, lazily."""
