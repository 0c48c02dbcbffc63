"""What logs of chat APIs hold: turns and tool calls in each API's spelling, streamed responses, and failures."""
