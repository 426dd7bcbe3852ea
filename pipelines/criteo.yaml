# Criteo's display-advertising logs, as published: tab-separated, without a header, plain or gzipped.
# embedforest train pipelines/criteo.yaml --out runs/criteo --set data.train=path/to/train.txt
# The rows have no time column, so the held-out rows are random. For the terabyte logs, set data.valid and data.test to
# the last days' files.
name: criteo
data:
  train: ../data/criteo/train.txt
  header: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13, C1, C2, C3, C4, C5, C6, C7, C8, C9,
           C10, C11, C12, C13, C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
  label: label
features:
  numeric: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
  category: [C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13, C14, C15, C16, C17, C18, C19, C20, C21,
             C22, C23, C24, C25, C26]
