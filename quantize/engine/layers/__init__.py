"""The layers and stages that methods act on, and the feeds that give them."""
