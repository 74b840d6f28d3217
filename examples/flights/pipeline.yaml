# Will a flight from New York arrive more than 15 minutes late? It is asked two hours before departure.
name: flights
sources: {path: data/flights.csv}
derive:
  scheduled: time_hour + to_minutes(minute)
  asked_at: scheduled - INTERVAL 2 HOUR
  weekday: isodow(make_date(year, month, day))
time: asked_at
split: {by: scheduled, eval: 30d, test: 60d}
label: {column: arr_delay, above: 15}   # cancelled flights have none, and count as unlabelled

tables:
  planes: {sources: {path: data/planes.csv}, key: tailnum}
  weather:
    sources: {path: data/weather.csv}
    derive: {reported: time_hour + INTERVAL 1 HOUR}   # a row sums up the hour that starts at `time_hour`
    key: origin
    time: reported
    within: 6h
  airport: &departures   # the flights' own history, of which a delay is known once the plane has left
    sources: {path: data/flights.csv}
    derive: {departed: time_hour + to_minutes(minute + dep_delay)}
    key: origin
    time: departed
  airline: {<<: *departures, key: carrier}
  route: {<<: *departures, key: dest}
  aircraft: {<<: *departures, key: tailnum}

features:
  carrier: category
  origin: category
  dest: category
  weekday: category
  sched_dep_time: number
  sched_arr_time: number
  distance: {type: number, log: true}

  seats: {type: number, from: planes}
  built: {type: number, from: planes, column: year}

  temp: {type: number, from: weather}
  humid: {type: number, from: weather}
  wind_speed: {type: number, from: weather}
  precip: {type: number, from: weather}
  pressure: {type: number, from: weather}
  visib: {type: number, from: weather}

  airport_delay: {type: number, from: airport, column: dep_delay, aggregate: mean, over: 3h}
  airport_departures: {type: number, from: airport, aggregate: count, over: 3h}
  airline_delay: {type: number, from: airline, column: dep_delay, aggregate: mean, over: 6h}
  route_delay: {type: number, from: route, column: dep_delay, aggregate: mean, over: 6h}
  aircraft_delay: {type: number, from: aircraft, column: dep_delay, aggregate: max, over: 12h}
  aircraft_rest: {type: number, from: aircraft, aggregate: since, over: 1d}

gate: [{metric: auc, min: 0.65}]
