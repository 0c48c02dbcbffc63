"""Other tools' formats, which are read and never written."""

from quantize.formats.foreign.awq import AwqReader
from quantize.formats.foreign.gptq import GptqReader

READERS = (GptqReader, AwqReader)
