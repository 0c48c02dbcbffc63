"""Other tools' formats, which are read and never written."""

from quantize.export.foreign.awq import AwqReader
from quantize.export.foreign.gptq import GptqReader

READERS = (GptqReader, AwqReader)
