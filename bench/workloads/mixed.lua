-- `mixed.lua ROUNDS`: calls, tables, objects, strings, coroutines and the garbage collector.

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

local function commonest_prefix(text)
  local counts, best = {}, 0
  local prefixes = coroutine.wrap(function()
    for word in text:gmatch("%w+") do coroutine.yield(word:sub(1, 3):upper()) end
  end)
  for prefix in prefixes do counts[prefix] = (counts[prefix] or 0) + 1 end
  for _, count in pairs(counts) do best = math.max(best, count) end
  return best
end

local Vector = {}
Vector.__index = Vector

local function vector(x, y) return setmetatable({x = x, y = y}, Vector) end
function Vector.__add(a, b) return vector(a.x + b.x, a.y + b.y) end
function Vector:scaled(factor) return vector(self.x * factor, self.y * factor) end
function Vector:length() return math.sqrt(self.x ^ 2 + self.y ^ 2) end

local function bounces(count, frames)
  local balls, total = {}, 0
  for index = 1, count do
    balls[index] = {place = vector(0, 0), speed = vector(math.sin(index), math.cos(3 * index))}
  end
  for _ = 1, frames do
    for _, ball in ipairs(balls) do
      ball.place = ball.place + ball.speed:scaled(0.5)
      if ball.place:length() > 10 then
        ball.speed, total = ball.speed:scaled(-1), total + 1
      end
    end
  end
  return total
end

for round = 1, tonumber(arg[1]) do
  local text = sorted_words(40000)
  local _, matches = text:gsub("a%d", "")
  print(round, fibonacci(28), matches, commonest_prefix(text), bounces(500, 200))
end
