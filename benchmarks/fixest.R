# Times fixest, glm or MASS from a Parquet file to a table of terms, so that R's start and its libraries don't count.
suppressMessages({library(arrow); library(data.table); library(fixest); library(MASS)})
arguments <- as.list(commandArgs(TRUE))
names(arguments) <- c("source", "out", "formula", "family", "errors", "weights", "rounds", "time_budget")
core_count <- parallel::detectCores()
setFixest_nthreads(core_count); setDTthreads(core_count); set_cpu_count(core_count); setFixest_notes(FALSE)
model <- as.formula(arguments$formula)
errors <- if (startsWith(arguments$errors, "~")) as.formula(arguments$errors) else arguments$errors
weights <- if (nzchar(arguments$weights)) reformulate(arguments$weights)

fit_group <- function(rows) {
  table <- switch(arguments$family,
    gaussian = coeftable(feols(model, rows, vcov = errors, weights = weights)),
    probit = coef(summary(glm(model, binomial("probit"), rows))),
    gamma = coef(summary(glm(model, Gamma("log"), rows))),
    "negative-binomial" = coef(summary(glm.nb(model, rows))),
    huber = cbind(coef(summary(rlm(model, rows))), NA),  # rlm gives no p-value
    coeftable(feglm(model, rows, arguments$family, vcov = errors, weights = weights)))
  list(term = rownames(table), estimate = table[, 1], se = table[, 2], t = table[, 3], p = table[, 4])
}
# One forked process per core, each with one thread, is about twice as fast as one loop with several threads.
fit_groups <- function(rows) {
  shards <- parallel::mclapply(seq_len(core_count) - 1, function(shard) {
    setFixest_nthreads(1); setDTthreads(1)
    rows[g %% core_count == shard, fit_group(.SD), keyby = g]
  }, mc.cores = core_count)
  setorder(rbindlist(shards), g)
}
times <- c()
while (length(times) < as.numeric(arguments$rounds) && sum(times) < as.numeric(arguments$time_budget)) {
  times <- c(times, system.time({
    rows <- setDT(read_parquet(arguments$source))
    terms <- if ("g" %in% names(rows)) fit_groups(rows) else as.data.table(fit_group(rows))
    write_parquet(terms, arguments$out)
  })[["elapsed"]])
}
cat(min(times))
