# Models, linear algebra, compressed files, and R's own ways of starting processes.
set.seed(1)
data <- data.frame(x = runif(5000), group = sample(letters[1:4], 5000, replace = TRUE))
data$y <- 3 * data$x + (data$group == "b") + rnorm(5000, sd = 0.1)

print(round(coef(lm(y ~ x + group, data)), 4))
print(round(tapply(data$y, data$group, median), 4))
square <- crossprod(matrix(rnorm(150 * 150), 150))
print(round(eigen(square)$values[1:3], 3))

saveRDS(data, "data.rds", compress = "xz")
print(identical(readRDS("data.rds"), data))
write.csv(data, "data.csv")
print(system("wc -l < data.csv", intern = TRUE))

means <- parallel::mclapply(split(data$y, data$group), mean, mc.cores = 2)
print(round(unlist(means), 4))

recurse <- function(depth) recurse(depth + 1)
print(tryCatch(recurse(0), error = function(e) "endless recursion was stopped"))
cat("done\n")
