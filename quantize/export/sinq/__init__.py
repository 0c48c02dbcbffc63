from quantize.export.base import Export


class SinqExport(Export):
    name = "sinq"

    @classmethod
    def recognises(cls, files, content):
        return False
