# WikiText-2: English Wikipedia articles, a line a row.
tasks:
  wikitext2:
    hub: Salesforce/wikitext
    revision: b08601e04326c79dfdd32d625aee71d232d685c3
    subset: wikitext-2-raw-v1
    split: train
    column: text
    running_text: true
