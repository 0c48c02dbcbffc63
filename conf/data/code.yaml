# Magicoder OSS-Instruct: programming problems with solutions, in several languages.
tasks:
  code:
    hub: ise-uiuc/Magicoder-OSS-Instruct-75K
    revision: 5f839b1f368a76b161028bb9edff055db34022b2
    split: train
    prompt_column: problem
    response_column: solution
