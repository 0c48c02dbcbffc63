"""The ways in which several formats lay out a weight's codes and scales. Each is decoded here, and only here."""
