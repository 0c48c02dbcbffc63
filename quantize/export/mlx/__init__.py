from quantize.export.base import Export


class MlxExport(Export):
    name = "mlx"

    @classmethod
    def recognises(cls, files, content):
        return False
