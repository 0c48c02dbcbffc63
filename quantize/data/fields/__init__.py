"""A raw row's named values: their usual names, their forms, and the count of those that go unused."""
