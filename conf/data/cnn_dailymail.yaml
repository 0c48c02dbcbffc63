# CNN/DailyMail: English news articles.
tasks:
  cnn_dailymail:
    hub: abisee/cnn_dailymail
    revision: 96df5e686bee6baa90b8bee7c28b81fa3fa6223d
    subset: 3.0.0
    split: train
    column: article
