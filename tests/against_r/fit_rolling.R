# Fits each model of rolling_models.jsonl to the rows of one window in each group of panels.csv.
source("fit.R")

fit_window <- function(model, rows) {
  start <- if (model[["window"]] == "all") -Inf else model$window_end - as.numeric(model[["window"]])
  fit_one(model, rows[year >= start & year < model$window_end])
}

write_results(lapply(readLines("rolling_models.jsonl"), fromJSON), fit_window, "rolling_expected.csv.gz")
