"""Has a module for each form of source, which divides it into parts that can be read lazily and apart."""
