# Fits each model of shift_models.jsonl to each group of shift_panels.csv, with fixest's l(), f() and d().
source("fit.R")
setFixest_estimation(panel.id = ~ firm + year)
panels <- fread("shift_panels.csv", na.strings = "")
write_results(lapply(readLines("shift_models.jsonl"), fromJSON), fit_one, "shift_expected.csv.gz")
