# Writes what R computes for the functions of formulas and for sunab(): Rscript tests/against_r/functions.R
# It needs fixest, data.table and jsonlite. The tests read only the file that this writes.
library(data.table)
library(fixest)

set.seed(2027)
Sys.setenv(TZ = "UTC")
edge_values <- c(
  0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.15, 0.25, 0.35, 0.155, -0.155, 2.675, 1.005, 0.3, 0.6, 0.7, 3, -3, 8, 15, 25,
  -25, 125, 1000, 0.001, 2^29, 1e-10, 123456.785, 0.49999999999999994, NA
)
x <- c(edge_values, round(runif(60, -20, 20), 3), (1:28) / 100 + 0.005)
recycle <- function(values) rep_len(values, length(x))
rows <- data.frame(
  x = x,
  w = recycle(c(2, 0.1, -0.1, 3, -2, 0.25, 0, 7, 1.1, NA, 0.3)),
  k = recycle(c(-2L, 0L, 1L, 2L, 3L, 15L, -25L, NA, 4L)),
  s = recycle(c("AB12", "a", "größer", "abc def", "x007y", NA, "日本語です")),
  t = recycle(c(
    "2020-12-31 23:59:59.75", "2021-01-01 00:00:00", "2021-01-03 12:30:15", "2024-02-29 01:02:03",
    "2024-12-30 06:00:00", "1969-12-31 23:59:58.5", NA
  ))
)
expressions <- c(
  sprintf("%s(x)", c(
    "abs", "sign", "ceiling", "floor", "trunc", "sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tan",
    "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "gamma", "lgamma", "round", "is.na",
    "as.numeric", "as.integer"
  )),
  sprintf("%s(t)", c("year", "isoyear", "quarter", "month", "hour", "minute", "second")),
  sprintf("round(x, %d)", c(0, 1, 2, 3, 12, -1, -2)), "round(k)", "round(k, -1)",
  "round(100 * log(x / w) / k, 1)", "round(round(x, 2) %% 0.3, 1)",
  "log(x, 10)", "log(x, 2)", "log(x, 3)", "floor(log(x, 10))", "floor(log(x, 2))",
  sprintf("x %s %s", rep(c("%%", "%/%"), each = 6), c("3", "1", "0.1", "-2", "w", "k")), "k %% 2", "k %/% 2",
  "atan2(x, w)", "pmax(x, w)", "pmin(x, w, 1)", "ifelse(x > 1, x, w)", "x %in% c(1, 0.5)",
  "substr(s, 2, 3)", "substr(s, 1, 2)", "substr(s, 0, 2)", "substr(s, 3, 2)", "substr(s, k, 4)", "substr(s, 2, k)",
  "substr(s, 1.9, 2.9)", "substring(s, 2, 3)", "substring(s, 2)", "substring(s, k)"
)
typed_rows <- transform(rows, t = as.POSIXct(t, tz = "UTC"))
values <- sapply(expressions, function(text) suppressWarnings(eval(str2lang(text), typed_rows)), simplify = FALSE)

panel <- expand.grid(period = 1:6, unit = 1:12)
panel$cohort <- c(3, 5, 10000)[panel$unit %% 3 + 1]
effect <- pmax(panel$period - panel$cohort + 1, 0) * panel$cohort
panel$y <- round(panel$unit / 4 + panel$period / 2 + effect + rnorm(nrow(panel)), 3)
estimates <- coef(feols(y ~ sunab(cohort, period, no_agg = TRUE) | unit + period, panel))

packages <- c("base", "stats", "utils", "methods", "graphics", "grDevices", "splines", "data.table", "fixest")
exported_names <- sort(unique(unlist(lapply(packages, getNamespaceExports))), method = "radix")

script_path <- sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))
output <- gzfile(file.path(dirname(script_path), "functions.json.gz"), "w")
writeLines(jsonlite::toJSON(
  list(
    rows = rows, values = values, panel = panel, sunab = as.list(estimates),
    names = grep("^[a-z][a-z0-9_]*$", exported_names, value = TRUE)
  ),
  dataframe = "columns", digits = I(17), na = "null", auto_unbox = TRUE
), output, useBytes = TRUE)
close(output)
