# Fail the build if the new model is easier to fool than the last, or less accurate than 60%.
spec:
  xi: 4/255
max_regression: 0.02
min_clean_accuracy: 0.6
