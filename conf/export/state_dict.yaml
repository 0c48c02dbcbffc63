# One file of NVFP4 tensors and a description, for models that no serving engine knows.
name: state_dict
