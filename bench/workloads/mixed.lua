-- Calls, tables, strings and the garbage collector.

local function fibonacci(n)
  if n < 2 then return n end
  return fibonacci(n - 1) + fibonacci(n - 2)
end

local function sorted_words(count)
  local words, state = {}, 1
  for index = 1, count do
    state = state * 48271 % 2147483647
    words[index] = string.format("%x", state)
  end
  table.sort(words)
  return table.concat(words, " ")
end

for round = 1, 8 do
  local _, matches = sorted_words(100000):gsub("a%d", "")
  print(round, fibonacci(31), matches)
end
