// Compiled, never run: ordinary use of the standard library, for each of KINDS record types.
#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#ifndef KINDS
#define KINDS 1
#endif

template <int Kind> struct Record {
    std::string name;
    std::variant<long, double, std::string> value;
    int shelves[Kind + 1];

    bool operator<(const Record &other) const { return name < other.name; }
};

template <typename Item> class Inventory {
public:
    void watch(std::function<void(const Item &)> watcher) { watchers.push_back(std::move(watcher)); }

    void read(std::istream &input)
    {
        for (Item item{}; input >> item.name >> item.shelves[0];) {
            item.value = item.name + std::to_string(item.shelves[0]);
            by_name[item.name] = std::make_shared<Item>(item);
            by_shelf[item.shelves[0]].push_back(item);
            for (auto &watcher : watchers)
                watcher(item);
        }
    }

    std::optional<Item> find(const std::string &name) const
    {
        auto found = by_name.find(name);
        return found == by_name.end() ? std::nullopt : std::optional(*found->second);
    }

    void report(std::ostream &output)
    {
        for (auto &[shelf, items] : by_shelf) {
            std::sort(items.begin(), items.end());
            output << shelf << std::accumulate(items.begin(), items.end(), std::string(), join);
            std::visit([&](const auto &value) { output << value << '\n'; }, items.front().value);
        }
    }

private:
    static std::string join(std::string text, const Item &item) { return text + ' ' + item.name; }

    std::unordered_map<std::string, std::shared_ptr<Item>> by_name;
    std::map<int, std::vector<Item>> by_shelf;
    std::deque<std::function<void(const Item &)>> watchers;
};

template <int Kind> std::string summary(const std::string &text)
{
    Inventory<Record<Kind>> inventory;
    std::set<Record<Kind>> seen;
    std::istringstream input(text);
    std::ostringstream output;
    inventory.watch([&](const auto &item) { seen.insert(item); });
    inventory.read(input);
    inventory.report(output);
    output << seen.size() << inventory.find(text).has_value();
    if constexpr (Kind > 1)
        output << summary<Kind - 1>(text);
    return output.str();
}

std::string summarise(const std::string &text)
{
    return summary<KINDS>(text);
}
