# SINQ's own format, for the sinq package's loader.
name: sinq
